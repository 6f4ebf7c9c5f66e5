"""Arguments for each fused kernel. Run as a module, it checks them in Triton's interpreter."""

import json

import torch

from ponderweaver.kernels.linear import linear_gelu
from ponderweaver.kernels.norms import group_norm_silu, residual_norm
from ponderweaver.kernels.rotary import attention_inputs, rope_frequencies

# Rows, tokens, heads, head size.
ODD_SHAPES = ((1, 1, 1, 32), (2, 5, 3, 96), (3, 7, 5, 104), (2, 3, 28, 128))
# Batch, channels, height, width, groups.
ODD_IMAGES = ((1, 32, 1, 5, 32), (2, 96, 13, 9, 32), (1, 16, 37, 41, 2), (1, 512, 7, 5, 32))


def kernel_cases(dtype, device, shapes=ODD_SHAPES, images=ODD_IMAGES):
    """Yield a name, a fused function and its arguments, laid out as the models pass them."""

    def random(*shape, dtype=torch.float32):
        return torch.randn(shape, device=device).to(dtype)

    for rows, tokens, heads, size in shapes:
        width = heads * size
        stream, update = 3 + random(rows, tokens, width), random(rows, tokens, width, dtype=dtype)
        gate, scale, shift = random(rows, 3, 1, width).unbind(1)
        for name, arguments in {
            "gated": (stream, update, gate, scale, shift, dtype),
            "ungated": (stream, update, None, scale[:1], shift[:1], dtype),
            "no update": (stream, None, None, scale, shift, dtype),
        }.items():
            yield f"residual_norm {name} {tuple(stream.shape)}", residual_norm, arguments
        table = rope_frequencies(torch.randint(111, (tokens, 2)), (size // 4,) * 2).to(device)
        kv = random(2, rows, heads, tokens + 6, size, dtype=dtype)[:, :, :, 4:-2]
        bias, gain = random(3, 1, heads, 1, size), 500 + 50 * random(3, 1, heads, 1, 1)
        bias[1], gain[::2] = 0, 1
        arguments = (random(rows, tokens, 3 * width, dtype=dtype), bias, gain, table, kv)
        yield f"attention_inputs {tuple(kv.shape)}", attention_inputs, arguments
        weight, bias = random(96, width, dtype=dtype) / width**0.5, random(96, dtype=dtype)
        yield f"linear_gelu {tuple(update.shape)}", linear_gelu, (update, weight, bias)
    for *shape, groups in images:
        x = (5 + random(*shape)).to(dtype, memory_format=torch.channels_last)
        weight, bias = random(2, shape[1], dtype=dtype)
        yield f"group_norm_silu {tuple(shape)}", group_norm_silu, (x, weight, bias, groups)


def errors(backend, device, dtypes):
    """Return the error of each case that a back end has a kernel for, in tolerances."""
    found = {}
    with torch.no_grad():
        for dtype in dtypes:
            for name, fused, arguments in kernel_cases(dtype, device):
                if kernel := fused.kernel(backend):
                    found[f"{name} {dtype}"] = fused.error(kernel, arguments)
    return found


if __name__ == "__main__":
    torch.manual_seed(0)
    print(json.dumps(errors("triton", "cpu", (torch.float32, torch.float16, torch.bfloat16))))
