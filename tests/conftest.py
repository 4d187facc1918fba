import os

import jax
import pytest

# Four virtual devices for the mesh tests; other tests set mesh.devices=1.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_platforms", "cpu")
# Compilation dominates the run time of the small test models, so disable XLA optimization.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"


@pytest.fixture(scope="session", autouse=True)
def isolate_cache_directory(tmp_path_factory):
    from storygen_jax.runtime.backend import enable_compilation_cache

    os.environ["STORYGEN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    enable_compilation_cache()


@pytest.fixture(scope="session", autouse=True)
def disable_default_sample_logging():
    """Logging samples would compile a search in every test that trains a config above size tiny."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("storygen_jax.config.presets.LOGGED_SAMPLE_COUNT", 0)
        yield
