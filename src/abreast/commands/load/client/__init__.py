"""The client for LLM servers. It sends one window of requests and times their replies.

endpoints/         the APIs that it can call; a new one is added there
target.py          a server's address and credentials
discovery.py       waits for a server and asks for its models
prompts.py         makes random texts from `vocabulary.py`, also for the requests that `traces.py` has read
synthetic.py       builds conversations, `images.py` and batches from random texts
conversations.py   makes prompts from a file that `datasets.py` has read
request_writer.py  turns a prompt into the bytes of a request
processes.py       runs a window in one process or in several
driver.py          the loop of one process, over the sockets of `connection.py`
schedule.py        decides when each request is sent, and whether it is counted
reply.py           parses a response
accounting.py      adds each finished request to the window's `statistics.py`
slo.py             checks those statistics against `--slo`
"""
