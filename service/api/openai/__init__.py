"""OpenAI's protocol, on the same engine."""
