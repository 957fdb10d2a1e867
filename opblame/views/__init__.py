"""Reports as text: for a terminal, and as JUnit XML, Markdown and HTML."""
