"""Make sure that the checkpoint is on disk. Imports no torch, so a missing file is reported at once."""

import logging
import shutil
from pathlib import Path

from ..common.errors import ResourceError
from ..config.settings import HubFile, ModelSettings

log = logging.getLogger("vista3d")


def check_weights(settings: ModelSettings) -> None:
    """Refuse weights that are neither on disk nor to be downloaded. Uses no network and creates nothing."""
    for folder in settings.required_folders:
        if not folder.is_dir():
            raise ResourceError(
                f"The folder {folder} does not exist. Correct bundle_root or weights_dir, or create it."
            )
    if settings.checkpoint.is_dir():
        raise ResourceError(f"The checkpoint {settings.checkpoint} is a folder. Point infer#ckpt_name at the file.")
    if not settings.checkpoint.exists() and settings.hub_file is None:
        repository = settings.repository
        raise ResourceError(
            f"The checkpoint {settings.checkpoint} does not exist. Correct infer#ckpt_name, or save "
            f"vista3d_pretrained_model/model.pt from https://huggingface.co/{repository} there. It is downloaded "
            "for you only with huggingface#enabled true and infer#ckpt_name left as shipped."
        )


def download(source: HubFile, checkpoint: Path) -> None:
    """Fetch the checkpoint, which appears whole or not at all. Processes that share the folder download it once."""
    from filelock import FileLock
    from huggingface_hub import hf_hub_download

    # The folder outlives a failure, so that the hub's client can take up what it left there.
    staging = checkpoint.with_name(f".{checkpoint.name}.download")
    try:
        checkpoint.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{staging}.lock"):
            if checkpoint.exists():
                return
            log.info("Downloading %s from %s. Its model card has the licence.", checkpoint, source.repo_id)
            fetched = hf_hub_download(source.repo_id, source.filename, revision=source.revision, local_dir=staging)
            Path(fetched).replace(checkpoint)
            shutil.rmtree(staging, ignore_errors=True)
    except Exception as error:  # The client's errors come from whichever HTTP library its version uses.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ResourceError(
            f"The checkpoint {checkpoint} is missing, and downloading it failed ({type(error).__name__}: {cause}). "
            f"Save {source.filename} from https://huggingface.co/{source.repo_id} under that name, or point "
            "infer#ckpt_name at a copy."
        ) from error
