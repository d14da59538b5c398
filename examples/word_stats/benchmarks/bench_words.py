import random

import word_stats

import abreast


def text(length):
    vocabulary = [letter * size for letter in "abcdefghij" for size in (2, 3, 4, 30)]
    return random.choices(vocabulary, k=length)


@abreast.benchmark(params={"length": [100, 1000]})
def unique(length):
    return abreast.Work(word_stats.unique, args=(text(length),), items=length)


@abreast.benchmark
def most_common():
    return abreast.Work(word_stats.most_common, args=(text(10_000), 5))


@abreast.benchmark
def median_length():
    return abreast.Work(word_stats.median_length, args=(text(10_000),))


@abreast.benchmark
def join():
    return abreast.Work(word_stats.join, args=(text(10_000),))
