"""Web research: answer a question with a search engine and a browser."""
