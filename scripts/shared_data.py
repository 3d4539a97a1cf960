"""One copy of a data set for all the tests, or all the notebooks, that a process runs."""

from functools import cache


def shared(read):
    """A function that gives the same arrays each time, since a copy takes longer than most tests."""

    def sums(data):
        return [part.view("u4").sum(dtype="u4") for part in (data.x, data.y, data.x_test, data.y_test)]

    @cache
    def first():
        return (data := read()), sums(data)

    def again():
        data, expected = first()
        assert sums(data) == expected, "an earlier test or notebook changed the data in place; it must take a copy"
        return data

    return again
