//! What `khv run` keeps and passes on to the daemons that it supervises.
