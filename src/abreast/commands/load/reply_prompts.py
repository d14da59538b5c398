"""The prompts on which servers' replies are compared. They are short, and of many kinds."""

Messages = list[dict[str, str]]

_QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "Suggest a name for a bakery, and explain it.",
    "What is 17 times 23? Show your work.",
    "Translate into French: The train leaves at noon.",
    "Begin a story about a lighthouse keeper.",
    "List five fruits as a JSON array.",
    "How do I make an omelette?",
    "Who wrote Hamlet, and what is it about?",
    "Write a haiku about rain.",
    "What does a database index do?",
    "Give me advice for a job interview.",
    "¿Cuál es la capital de Perú?",
    "请用一句话介绍长城。",
    "Write an SQL query that counts orders by day.",
    "Compare cats and dogs as pets.",
    "Describe the smell of a forest.",
    "Write an email that postpones a meeting.",
    "What causes inflation?",
    "Plan a weekend in Lisbon.",
    "Summarise: The council met on Monday, argued about the new bridge for three hours, and put off the vote.",
)
_CONVERSATIONS = (
    {"system": "You are a pirate.", "user": "How is the weather?"},
    {"system": "Answer like a patient teacher.", "user": "What is gravity?"},
)
_TWO_TURNS = (("user", "My name is Ada."), ("assistant", "Hello!"), ("user", "Make a rhyme with my name."))

PROMPTS: list[Messages] = [
    *([{"role": "user", "content": question}] for question in _QUESTIONS),
    *([{"role": role, "content": text} for role, text in turns.items()] for turns in _CONVERSATIONS),
    [{"role": role, "content": text} for role, text in _TWO_TURNS],
]
