"""The releases of TRL that the trainer fits. It overrides private methods, which a minor release may change."""

from importlib import metadata

MINOR_RELEASE = "1.21"
REQUIREMENT = "trl>=1.21,<1.22"


def require_trl() -> None:
    """Raise `ImportError` unless one of those releases is installed."""
    try:
        version = metadata.version("trl")
    except metadata.PackageNotFoundError:
        raise ImportError(f"TRL is not installed; run: pip install '{REQUIREMENT}'") from None
    if not version.startswith(f"{MINOR_RELEASE}."):
        raise ImportError(f"samesum's GRPOTrainer does not fit TRL {version}; run: pip install '{REQUIREMENT}'")
