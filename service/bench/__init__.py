"""`sidegate bench`: the server beside a plain transformers loop, in one run."""
