import unittest

from primes import primes_below


class Primes(unittest.TestCase):
    def test_below_ten(self):
        assert primes_below(10) == [2, 3, 5, 7]
