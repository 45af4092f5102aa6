import gc
import sys
from importlib.util import find_spec

from stepscope.common.errors import StepscopeError, UsageError
from stepscope.recipes.llama.options import parse_options


def main() -> None:
    options = parse_options(sys.argv[1:])
    if not find_spec("torch"):
        raise UsageError("the recipe needs torch: pip install 'stepscope[torch]'")
    # Torch's modules are many objects that never die. Collections that visit them slow the
    # start, and later pause a step on one rank while all the others wait.
    gc.disable()
    import torch.distributed as dist

    from stepscope.recipes.llama.sharding import join_job
    from stepscope.recipes.llama.train import train

    gc.freeze()
    gc.enable()
    train(options, join_job(options.device))
    dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except StepscopeError as error:
        print(f"llama: {error}", file=sys.stderr)
        sys.exit(2)
