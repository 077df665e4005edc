from support.pipelines import collect  # noqa: F401
