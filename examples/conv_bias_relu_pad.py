# A 3x3 convolution, a bias, a ReLU and an output pad, in TVMScript. lightsched reads this file without
# running it, so TVM need not be installed:  lightsched check examples/conv_bias_relu_pad.py
from tvm.script import tir as T


@T.prim_func
def main(
    x: T.Buffer((1, 14, 14, 24), "float16"),
    w: T.Buffer((3, 3, 24, 40), "float16"),
    bias: T.Buffer((40,), "float16"),
    y: T.Buffer((1, 14, 14, 40), "float16"),
):
    conv = T.alloc_buffer((1, 12, 12, 40), "float16")
    biased = T.alloc_buffer((1, 12, 12, 40), "float16")
    relu = T.alloc_buffer((1, 12, 12, 40), "float16")
    for i0, i1, i2, i3, k0, k1, k2 in T.grid(1, 12, 12, 40, 3, 3, 24):
        with T.block("conv"):
            n, row, col, f, dy, dx, c = T.axis.remap("SSSSRRR", [i0, i1, i2, i3, k0, k1, k2])
            with T.init():
                conv[n, row, col, f] = T.float16(0)
            conv[n, row, col, f] += x[n, row + dy, col + dx, c] * w[dy, dx, c, f]
    for i0, i1, i2, i3 in T.grid(1, 12, 12, 40):
        with T.block("bias"):
            n, row, col, f = T.axis.remap("SSSS", [i0, i1, i2, i3])
            biased[n, row, col, f] = conv[n, row, col, f] + bias[f]
    for i0, i1, i2, i3 in T.grid(1, 12, 12, 40):
        with T.block("relu"):
            n, row, col, f = T.axis.remap("SSSS", [i0, i1, i2, i3])
            relu[n, row, col, f] = T.max(biased[n, row, col, f], T.float16(0))
    for i0, i1, i2, i3 in T.grid(1, 14, 14, 40):
        with T.block("pad"):
            n, row, col, f = T.axis.remap("SSSS", [i0, i1, i2, i3])
            y[n, row, col, f] = T.if_then_else(
                row >= 1 and row < 13 and col >= 1 and col < 13, relu[n, row - 1, col - 1, f], T.float16(0)
            )
