"""Stand-ins for CPUs that this one may not be: their tiles and layouts, with each instruction spelt out."""

from llava_trt.kernels import targets
from llava_trt.kernels.code import I32


class _Vnni:
    def _add(self, instruction, sums, weights, inputs):
        spelt_out = {"vpdpbusd": targets.Target.add_bytes, "vpdpwssd": targets.Target.add_words}[instruction]
        return spelt_out(self, sums, weights.view(I32), inputs.view(I32))


class Vnni(_Vnni, targets.Vnni):
    pass


class Vnni512(_Vnni, targets.Vnni512):
    pass


class ArmDot(targets.ArmDot):
    def _signed_dot(self, sums, weights, inputs):
        for shift in (0, 8, 16, 24):
            sums += ((weights.view(I32) << shift) >> 24) * ((inputs.view(I32) << shift) >> 24)
        return sums


def on_this_cpu(kind):
    return kind(*vars(targets.host()).values())
