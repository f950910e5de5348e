"""Results files as tables, Markdown, a page, and the difference between two runs."""
