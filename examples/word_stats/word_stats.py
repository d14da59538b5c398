from collections import Counter


def unique(words):
    return list(dict.fromkeys(words))


def most_common(words, count):
    return Counter(words).most_common(count)


def median_length(words):
    lengths = sorted(map(len, words))
    return lengths[len(lengths) // 2]


def join(words):
    return " ".join(words)
