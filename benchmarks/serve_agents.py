#!/usr/bin/env python3
"""Runs one agent loop each in LangChain, pydantic-ai and the OpenAI Agents SDK against `rankwise serve`.

    pip install langchain langchain-openai 'pydantic-ai-slim[openai]' openai-agents
    benchmarks/serve_agents.py build/rankwise [MODEL] [SERVE_FLAG ...]

The clients keep their default tool settings, and tracing is off. It fails unless each agent calls the tool and reports
its result.
"""

import argparse
import os
from pathlib import Path

import agents
import langchain.agents
import langchain_openai
import pydantic_ai
from serve_harness import Server

MODEL_NAME = "local"
QUESTION = "What is the temperature in Oslo? Use the get_temperature tool."
TEMPERATURE = "17"
MAX_TOKENS = 64


def get_temperature(city: str) -> str:
    """Returns the current temperature in a city."""
    return f"It is {TEMPERATURE} degrees in {city}."


def run_langchain() -> str:
    model = langchain_openai.ChatOpenAI(model=MODEL_NAME, temperature=0, max_completion_tokens=MAX_TOKENS)
    agent = langchain.agents.create_agent(model, tools=[get_temperature])
    return agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})["messages"][-1].content


def run_pydantic_ai() -> str:
    settings = {"temperature": 0, "max_tokens": MAX_TOKENS}
    agent = pydantic_ai.Agent(f"openai:{MODEL_NAME}", tools=[get_temperature], model_settings=settings)
    return agent.run_sync(QUESTION).output


def run_agents_sdk() -> str:
    agents.set_tracing_disabled(True)
    settings = agents.ModelSettings(temperature=0, max_tokens=MAX_TOKENS)
    tools = [agents.function_tool(get_temperature)]
    agent = agents.Agent(name="weather", model=MODEL_NAME, tools=tools, model_settings=settings)
    return agents.Runner.run_sync(agent, QUESTION).final_output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    arguments, flags = parser.parse_known_args()
    with Server(arguments.binary.resolve(), arguments.model, "--model-name", MODEL_NAME, *flags) as server:
        os.environ.update(
            OPENAI_BASE_URL=server.url, OPENAI_API_KEY="unused", LANGSMITH_TRACING="false", NO_PROXY="127.0.0.1"
        )
        answers = {run.__name__: run() for run in (run_langchain, run_pydantic_ai, run_agents_sdk)}
    for name, answer in answers.items():
        print(f"{name}: {answer!r}")
    if not all(TEMPERATURE in answer for answer in answers.values()):
        raise SystemExit(f"an answer lacks the tool's result, {TEMPERATURE}")


if __name__ == "__main__":
    main()
