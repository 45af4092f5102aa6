"""What `stepscope fit` installs in the script's own process."""

import os

import msgspec
from wrapt import register_post_import_hook

from stepscope.common.records import fit


def install() -> None:
    request = msgspec.json.decode(os.environ[fit.REQUEST], type=fit.FitRequest)
    if request.gpus > 1:  # as torchrun would, for rank 0
        os.environ.update(
            RANK="0",
            LOCAL_RANK="0",
            GROUP_RANK="0",
            WORLD_SIZE=str(request.gpus),
            LOCAL_WORLD_SIZE=str(min(request.gpus, fit.GPUS_A_NODE)),
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT="0",
            TORCHELASTIC_RUN_ID="fit",
        )

    def watch(_: object) -> None:
        from stepscope.sizing.probes import observing, stand_ins

        stand_ins.run_alone(request.gpus)
        stand_ins.leave_weights_unset()
        observing.watch(request)

    register_post_import_hook(watch, "torch")
