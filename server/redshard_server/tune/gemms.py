"""Has torch's TunableOp choose among rocBLAS's and hipBLASLt's kernels for each large product.

TunableOp's own file has no lock, so it only ever sees a temporary one.
"""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.cuda import tunable
from tqdm import tqdm

from redshard_kernels.attention.check import TOLERANCE
from redshard_kernels.twins import TorchOps
from redshard_server.tune.calls import Matrices, repeat
from redshard_server.tune.store import Faulted, Results, Watch, digest

log = logging.getLogger(__name__)

_MILLISECONDS, _ITERATIONS = 5, 20
"""For each of the vendor's kernels that comes close. There are hundreds."""
_ROTATED_MIB = 384


def tune_gemms(
    ops: TorchOps, dtype: torch.dtype, work: Sequence[tuple[Matrices, int]], watch: Watch
) -> Iterator[Results]:
    """`work` pairs matrices with a token count. Yields all results so far after each."""
    libraries = digest(_validators())
    with _scratch_file():
        tunable.set_max_tuning_duration(_MILLISECONDS)
        tunable.set_max_tuning_iterations(_ITERATIONS)
        tunable.set_rotating_buffer_size(_ROTATED_MIB)
        tunable.set_numerical_check_tolerances(True, 4 * TOLERANCE[dtype], TOLERANCE[dtype])
        tunable.enable(True)
        tunable.tuning_enable(True)
        try:
            for matrices, tokens in tqdm(work, desc="Tuning the vendor's products", unit=" sizes"):
                with suppress(Faulted), watch(f"TunableOp {matrices.shape} {tokens}"):
                    repeat(ops, matrices.calls[:1], matrices.operands(tokens))
                found: Any = tunable.get_results()
                yield {("gemm", libraries, op, sizes): name for op, sizes, name, _ in found}
        finally:
            tunable.tuning_enable(False)


def use_gemms(results: Results) -> None:
    """Leaves TunableOp alone if there is nothing for it, or the user has turned it on."""
    gemms = {key[1:]: name for key, name in results.items() if key[0] == "gemm"}
    if not gemms or tunable.is_enabled():
        return
    validators = _validators()
    libraries = digest(validators)
    lines = [f"Validator,{name},{version}" for name, version in validators]
    lines += [f"{op},{sizes},{name}" for (by, op, sizes), name in gemms.items() if by == libraries]
    with _scratch_file() as path:
        path.write_text("\n".join(lines) + "\n")
        tunable.read_file()
    tunable.tuning_enable(False)
    tunable.enable(True)
    log.info("TunableOp: %d tuned products", len(tunable.get_results()))


def _validators() -> list[Any]:
    """The names and versions of the libraries, whose kernels are chosen by number."""
    return sorted(tunable.get_validators())


@contextmanager
def _scratch_file() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        tunable.set_filename(str(path := Path(folder, "tunableop.csv")))
        yield path
