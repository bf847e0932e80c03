import chaos


def test_a_slice_of_chaos(cluster):
    assert chaos.run(cluster, seed=1, seconds=45, jobs=3) == []
