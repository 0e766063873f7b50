"""The operations' implementations. Their public names are in the top-level package."""
