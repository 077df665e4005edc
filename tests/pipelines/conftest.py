from helpers.pipelines import collect  # noqa: F401
