"""From `Results` to the terminal's text, a CSV file and a page."""
