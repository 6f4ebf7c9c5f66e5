from ponder_cases import UNUSED, PonderCase


def test_pixelponder_matches_the_authors_code(pixelponder_case, request):
    case = PonderCase(*pixelponder_case)
    if case.needs_host:
        request.getfixturevalue("comfyui")
    outputs = case.outputs()
    for name in case.case["outputs"].keys() - UNUSED:
        expected = case.expected[name]
        assert outputs[name].shape == expected.shape, name
        error = (outputs[name] - expected).abs().max() / expected.abs().max()
        assert error <= case.case["tolerance"], name
