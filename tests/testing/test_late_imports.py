"""Parts of Timelane that are imported late may be first used under `explore`."""

from helpers.waiting import run_script


def test_no_part_of_timelane_keeps_a_virtual_clock():
    source = """
        import asyncio, sys, time
        import timelane as tl
        from timelane.testing import explore

        async def first_use(device):
            assert [getattr(tl, name) for name in dir(tl)]

        asyncio.run(explore(first_use, seeds=1))
        ours = [vars(each) for name, each in [*sys.modules.items()] if name.startswith("timelane")]
        print({each.get("perf_counter_ns") for each in ours} == {None, time.perf_counter_ns})
    """
    assert run_script(source).strip() == "True"
