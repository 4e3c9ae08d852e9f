"""The checks and measurements for a borrowed GPU. ./dev gpu-trial packs them, and docs/gpu-trial.md describes them."""
