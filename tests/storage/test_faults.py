from tests.storage import faults


def test_every_writer_leaves_the_old_or_the_new_and_can_write_again(tmp_path):
    outcomes = faults.run(tmp_path, calls=2)
    assert sum(outcomes.values()) == 2 * len(faults.WRITERS)
    assert {left for _, _, left in outcomes} <= {"old", "new"}
