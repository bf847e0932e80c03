"""The CUDA kernels for products and attention. Without a GPU, they are only chosen and compiled."""

import pytest
from cuda_product_cases import CASES, assert_right

import kiln


@pytest.mark.parametrize("name", CASES)
def test_the_kernel_that_is_chosen(name):
    schedule, make = CASES[name]
    assert schedule in kiln.explain(make().graph, target="cuda:sm_90")


@pytest.mark.parametrize("sm", [75, 86, 90, 120])
@pytest.mark.parametrize("name", ["layout_tn", "four_bits_40", "attention"])
def test_each_generation_compiles(name, sm):
    artifact = kiln.compile_artifact(CASES[name][1]().graph, target=f"cuda:sm_{sm}")
    assert (b"wgmma" in artifact) == (sm == 90 and name != "four_bits_40")
    assert (b"mma" in artifact) == (sm >= 80)


# An older chip's kernels run through their PTX.
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("target", ["cuda", "cuda:sm_80", "cuda:sm_75"])
@pytest.mark.parametrize("name", CASES)
def test_results(name, target):
    case = CASES[name][1]()
    try:
        results = kiln.compile(case.graph, target=target)(*map(kiln.to_gpu, case.arrays))
    except kiln.IncompatibleError as error:
        if target == "cuda":
            raise
        pytest.skip(str(error))
    assert_right(map(kiln.to_numpy, results), case)


@pytest.fixture
def element_cost():
    return 9


@pytest.mark.usefixtures("simulator")
@pytest.mark.parametrize("name", CASES)
def test_simulated_results(name):
    case = CASES[name][1]()
    assert_right(kiln.compile(case.graph, "simulated:sm_80")(*case.arrays), case)


@pytest.mark.usefixtures("simulator")
@pytest.mark.parametrize("name", [x for x in CASES if x.startswith("sums") or x.endswith("_free")])
def test_simulated_sums_and_drawn_tasks_of_sm_90(name):
    case = CASES[name][1]()
    assert_right(kiln.compile(case.graph, "simulated:sm_90")(*case.arrays), case)
