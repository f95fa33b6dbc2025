"""The matrix product."""

import math

import torch

from .. import functional
from .entry import AT_THE_FLOOR, Benchmark, Op, Sample, Shape, Target, Traffic, cpu_benchmark


def _shapes(a: Shape, b: Shape) -> Sample:
    return Sample({"input": a, "b": b})


def _product(rows: int, depth: int, columns: int, batch: Shape = ()) -> Sample:
    return _shapes((*batch, rows, depth), (*batch, depth, columns))


def _flops(sample: Sample) -> float:
    a, b = sample.shapes.values()
    batch = torch.broadcast_shapes(a[:-2], b[:-2])
    return 2 * math.prod(batch) * math.prod(a[-2:]) * (b[-1] if len(b) > 1 else 1)


def _benchmark(kind: str, sizes: tuple[int, int, int], **targets: Target | None) -> Benchmark:
    return Benchmark(" x ".join(map(str, sizes)), _product(*sizes), targets, kind=kind)


_PORTABLE = _product(72, 136, 40)
_LEVEL = Target(each=0.95)
_NEAR: dict[str, Target | None] = dict.fromkeys(("float32", "tf32", "bfloat16"), Target(each=0.8))

MATMUL = Op(
    "matmul",
    functional.matmul,
    torch.matmul,
    examples=[
        _PORTABLE,
        _shapes((24, 200), (200,)),
        _product(9, 1, 11),
        _shapes((3, 5, 7), (7, 4)),
    ],
    edge_cases=[
        _shapes((7,), (7,)),
        _shapes((3,), (2, 3, 2)),
        _shapes((2, 1, 2, 3), (2, 3, 2)),
        _shapes((2, 2, 3), (3,)),
        _shapes((2, 1, 3, 4, 5), (3, 1, 5, 6)),
        _shapes((301,), (301, 45)),
        _shapes((2, 1, 33, 69), (3, 69, 21)),
        _product(35, 67, 19, batch=(3,)),
        _product(20, 5_001, 24),
        *_PORTABLE.badly_scaled(),
        *(
            sample.but(gpu_only=True)
            for sample in (
                _product(1_153, 1_031, 1_201),
                _product(2_304, 1_088, 2_056),
                _product(1_000, 3_000, 1_000),
                _product(8, 2_048, 3_000),
                _product(40_001, 8, 24),
                _product(16, 37, 17, batch=(701,)),
                _product(3_001, 1, 1_001),
                _product(1_040, 71, 136),
                _product(327, 4, 5),
                _product(5, 5, 168),
                _product(73, 4, 325),
                _product(293, 4, 196),
                _product(136, 4, 216),
                _product(130, 72, 136, batch=(5, 31)),
                _shapes((6, 100, 264), (264, 520)),
                _shapes((2_500, 4_104), (4_104,)),
                _shapes((300_007,), (300_007, 3)),
                *_product(136, 1_024, 72).badly_scaled(),
                *_product(1_100, 1_024, 1_200).badly_scaled(),
            )
        ),
    ],
    invalid=[
        (_shapes((2, 3), (4, 5)), "inner size"),
        (_shapes((3,), (4,)), "inner size"),
        (_shapes((2, 3, 4), (5, 4, 3)), "broadcast"),
        (_shapes((), (3,)), "at least one dimension"),
    ],
    benchmarks=[
        _benchmark("", (4096,) * 3, float32=Target(each=2.5), tf32=_LEVEL, bfloat16=_LEVEL),
        _benchmark("", (8192,) * 3, float32=Target(each=2.5)),
        _benchmark("medium", (1024,) * 3, float32=Target(each=2), tf32=None, bfloat16=None),
        _benchmark("unaligned", (4097, 1023, 2049), tf32=Target(each=2), bfloat16=Target(each=2)),
        _benchmark("skinny", (16, 8192, 8192), **_NEAR),
        _benchmark("vector", (8192, 8192, 1), float32=AT_THE_FLOOR, bfloat16=AT_THE_FLOOR),
        _benchmark("vector", (1, 8192, 8192), float32=AT_THE_FLOOR, bfloat16=AT_THE_FLOOR),
        Benchmark("64 of 512 x 64 x 512", _product(512, 64, 512, (64,)), _NEAR, kind="batch"),
        Benchmark("4096 of 32 cubed", _product(32, 32, 32, (4096,)), _NEAR, kind="batch"),
        Benchmark("8192 of 16 x 37 x 17", _product(16, 37, 17, (8192,)), _NEAR, kind="batch"),
        _benchmark("skinny", (131_072, 16, 16), **_NEAR),
        _benchmark("deep", (64, 65_536, 64), **_NEAR),
        _benchmark("odd pitch", (4112,) * 3, **_NEAR),
        _benchmark("small", (128, 186, 64), **_NEAR),
        Benchmark(
            "8 x 8 x 8", _product(8, 8, 8), {"float32": Target(extra_us=3)}, False, "tiny", "wall"
        ),
        cpu_benchmark(_product(256, 256, 256), "256 x 256 x 256"),
    ],
    tensor_cores=True,
    families=("portable", "vector", "outer", "small"),
    whole_numbers=lambda sample: 3,
    backward_traffic=Traffic(inputs=2),
    flops=_flops,
)

OPS = [MATMUL]
