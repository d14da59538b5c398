from collections import Counter


def unique(words):
    return sorted(set(words), key=words.index)


def most_common(words, count):
    return Counter(words).most_common(count)


def median_length(words):
    return sum(map(len, words)) // len(words)


def join(words):
    return " ".join(words)
