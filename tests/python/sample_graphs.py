import kiln


def axpy(dtype="f32"):
    """z = scalar * x + y, for matrices of any size."""
    g = kiln.GraphBuilder()
    x, y = (g.input(name, dtype, ["m", "n"]) for name in "xy")
    g.output("z", g.scalar(0, dtype) * x + y)
    return g


def flip(dtype="f32"):
    """It is wrong if it runs in place."""
    g = kiln.GraphBuilder()
    g.output("y", g.input("x", dtype, ["n"]).flip(0))
    return g


def lookup():
    g = kiln.GraphBuilder()
    table, ids = g.input("table", "f32", ["rows"]), g.input("ids", "i64", ["n"])
    g.output("y", table.index_select(ids, axis=0))
    return g


def centre():
    """It needs scratch: the mean comes from one kernel and is used by another."""
    g = kiln.GraphBuilder()
    x = g.input("x", "f32", ["n"])
    g.output("y", x - x.mean())
    return g
