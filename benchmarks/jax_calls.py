"""What a jitted call from JAX costs, beside the same call on NumPy arrays and JAX's own attention.

The difference between the first two columns is the price of crossing from XLA to Startile.
"""

from functools import partial

import jax
import numpy as np
from method import command_line, print_header, print_row, take_turns

import startile

CASES = {
    "8 tokens, 2 heads of 8": (8, 8, 2, 8),
    "1,024 tokens, 12 heads of 64": (1024, 1024, 12, 64),
    "one query over 16,384 keys, 12 heads of 64": (1, 16_384, 12, 64),
}


def wait_for(function, *arrays):
    return function(*arrays).block_until_ready()


def main() -> None:
    rounds = command_line(__doc__).parse_args().rounds
    cpu = startile.get_runtime().devices[0]
    print(f"Microseconds, measured on {cpu.workers} cores of {cpu.model}. JAX {jax.__version__}.")
    print_header("Float32", "Startile on NumPy arrays", "Startile under jit", "JAX's own")
    rng = np.random.default_rng(0)
    for name, (queries, keys, *rest) in CASES.items():
        qkv = [rng.standard_normal((1, n, *rest), np.float32) for n in (queries, keys, keys)]
        sides = {"numpy": partial(startile.attention, *qkv, layout="blhd")}
        for module in startile.jax, jax.nn:
            function = jax.jit(module.dot_product_attention)
            sides[module.__name__] = partial(wait_for, function, *jax.device_put(qkv))
        for side in sides.values():
            side()  # The first call compiles.
        print_row(name, *(f"{np.median(t) * 1e6:,.0f}" for t in take_turns(sides, rounds).values()))


if __name__ == "__main__":
    main()
