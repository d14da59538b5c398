"""The steps of the GitHub Action, which action.yml runs. They take their inputs from variables, never from a shell."""
