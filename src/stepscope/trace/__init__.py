"""The tables that every format is read into, and the primitives that work on them."""
