// Talks to the server. The key stays in memory, and goes nowhere else.

let key = "";

export function useKey(value) {
  key = value.trim();
}

function failure({ error }) {
  return Object.assign(new Error(error.message), { code: error.code });
}

async function send(path, body, signal) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  if (body) headers["Content-Type"] = "application/json";
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, body: JSON.stringify(body), signal });
  if (response.ok) return response;
  const plain = { error: { message: `The server answered with HTTP ${response.status}.` } };
  throw failure(await response.json().catch(() => plain));
}

export async function call(path, body, signal) {
  return (await send(path, body, signal)).json();
}

// Resolves to the `done` object. EventSource cannot send a body, so this reads the stream itself.
export async function generate(body, onToken, signal) {
  const response = await send("generate", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let part; !(part = await reader.read()).done; ) {
    const blocks = (pending + part.value).split("\n\n");
    pending = blocks.pop();
    for (const block of blocks) {
      const [, event, data] = block.match(/^event: (\w+)\ndata: (.*)$/s);
      if (event === "done") return JSON.parse(data);
      if (event === "error") throw failure(JSON.parse(data));
      onToken(JSON.parse(data));
    }
  }
  throw new Error("The stream was cut before the answer was complete.");
}

export function asCurl(body) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl -sN ${quoted(new URL("generate", location.href).href)}`,
    "-H 'Content-Type: application/json'",
    ...(key ? ['-H "Authorization: Bearer $SIDEGATE_API_KEY"'] : []),
    `-d ${quoted(JSON.stringify(body))}`,
  ].join(" \\\n  ");
}
