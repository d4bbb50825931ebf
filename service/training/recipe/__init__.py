"""The built-in recipe: examples that Sidegate generates itself."""
