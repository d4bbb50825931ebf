// Draws answers and ablations. What a model or a user wrote is only ever added as text.

const SERIES = [
  ["with", "With the context", "loss_with_context"],
  ["without", "Without it", "loss_without_context"],
  ["decoy", "With a decoy", "loss_with_decoy_context"],
];

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export class Answer {
  #tokens = [];
  #highest = 0;

  constructor(card) {
    [this.output, this.footer] = card.querySelectorAll("output, footer");
    this.output.replaceChildren();
    this.say("");
  }

  // The tint is relative to the answer's highest gate value.
  add({ text, gate }) {
    const span = element("span", gate ? { title: `gate value ${gate.toFixed(3)}` } : {}, text);
    this.output.append(span);
    if (!gate || !text) return;
    this.#tokens.push([span, gate]);
    const changed = gate > this.#highest ? this.#tokens : this.#tokens.slice(-1);
    this.#highest = Math.max(this.#highest, gate);
    for (const [one, value] of changed) one.style.setProperty("--gate", value / this.#highest);
  }

  say(text, isProblem = false) {
    this.footer.textContent = text;
    this.footer.classList.toggle("problem", isProblem);
  }
}

export function drawAblation(result, legend, chart) {
  const series = SERIES.filter(([, , field]) => result[field] !== null);
  const highest = Math.max(1, ...result.tokens.flatMap((t) => series.map(([, , f]) => t[f])));
  const caption = (name, value) => `${name}: ${value.toFixed(2)}`;
  legend.replaceChildren(
    ...series.map(([className, name, field]) =>
      element("li", { className }, caption(name, result[field])),
    ),
  );
  chart.replaceChildren(
    ...result.tokens.map((token, index) => {
      const bars = series.map(([className, , field]) => {
        const bar = element("i", { className });
        bar.style.setProperty("--share", token[field] / highest);
        return bar;
      });
      const title = series.map(([, name, field]) => caption(name, token[field])).join("\n");
      const isLast = index === result.tokens.length - 1;
      const label = isLast ? "(end)" : token.text.replaceAll("\n", "↵").replaceAll(" ", "·") || "…";
      return element("li", { title }, element("div", { className: "bars" }, ...bars), label);
    }),
  );
}
