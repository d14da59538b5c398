"""Tables, sentences and charts, and the writers for the terminal, Markdown, CSV, Excel and HTML."""
