"""The command line: argument parsing and printing only. Commands import their work lazily."""
