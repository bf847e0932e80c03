"""An independent judge of the compiler: a plain interpreter, error bounds and random graphs."""
