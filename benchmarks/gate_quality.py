"""The shipped gate's greedy exact match on the recipe's held-out split, through the engine.

python -m benchmarks.gate_quality
"""

from statistics import fmean

from alignment.scoring import read_conversations, read_domain
from service.engine.engine import Engine
from service.model.pair import ModelPair
from service.options import PRESETS, ModelOptions
from service.schemas import AblateRequest, GenerateRequest
from service.store.gates import load_gate
from service.training.recipe.tasks import FAMILIES
from service.training.run import recipe_tasks

EACH, SEED = 100, 1234
UNRELATED = ("You are friendly and concise.", "The wifi password is Tamarind.")


def main() -> None:
    small = PRESETS["small"]
    assert small.gate
    models = ModelPair.load(ModelOptions(small.content_model, small.context_model))
    tasks, shares = recipe_tasks(models, SEED, held_out=True), {}
    with Engine(models) as engine:
        engine.activate(load_gate(small.gate))
        for family in (*FAMILIES, "injected"):
            examples = [tasks.one(family) for _ in range(EACH)]
            futures = [
                engine.generate(
                    GenerateRequest(
                        content=e.content, context=e.context, temperature=0, max_new_tokens=32
                    )
                )
                for e in examples
            ]
            shares[family] = fmean(
                f.result().text == e.target for f, e in zip(futures, examples, strict=True)
            )
            print(f"{family:10} {shares[family]:.0%}")
        print(f"{'all seven':10} {fmean(shares[family] for family in FAMILIES):.1%}")

        chats = [(turns[-2]["content"], turns[-1]["content"]) for turns in read_conversations(None)]
        prose = [(passage, None) for passage in read_domain(None).split("\n\n")]
        for kind, pairs in (("chat", chats), ("prose", prose)):
            items = [
                AblateRequest(context=context, content=content, target=target)
                for context in UNRELATED
                for content, target in pairs
            ]
            tokens = [token for result in engine.ablate(items).result() for token in result.tokens]
            harm = fmean(token.loss_with_context - token.loss_without_context for token in tokens)
            print(f"An unrelated context changes the loss on {kind} by {harm:+.3f} nats")


if __name__ == "__main__":
    main()
