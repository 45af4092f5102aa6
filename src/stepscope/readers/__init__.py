"""One module a format, each filling the tables of `stepscope.trace`."""
