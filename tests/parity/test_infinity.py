import torch

from infinity_cases import InfinityCase


def test_infinity_matches_the_authors_code(infinity_case):
    case = InfinityCase(*infinity_case)
    outputs = case.outputs()
    assert outputs.keys() == case.case["outputs"].keys()
    for name, bound in case.case["outputs"].items():
        torch.testing.assert_close(
            outputs[name].float(),
            case.expected[name].float(),
            atol=0 if bound.get("exact") else bound["atol"],
            rtol=0,
            msg=lambda text, name=name: f"{name}: {text}",
        )
