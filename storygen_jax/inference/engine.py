"""Search and scoring on token ids, with the roles of a trained model."""

import dataclasses
import functools
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from storygen_jax.common_types import Batch, EncodedExample
from storygen_jax.config.fields import MAX_INT32
from storygen_jax.config.loading import override_settings
from storygen_jax.config.schema import MAX_TOKENS, DecodeSettings
from storygen_jax.data.examples import Example
from storygen_jax.decoding.beam import beam_search
from storygen_jax.decoding.decoder import Hypotheses
from storygen_jax.decoding.logits_processor import Constraints, LogitsProcessor, SteeringParams
from storygen_jax.decoding.mbr import compute_mbr_scores
from storygen_jax.decoding.sampling import sample_sequences
from storygen_jax.errors import require
from storygen_jax.inference.batcher import Batcher
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.losses.likelihood import itf_weights
from storygen_jax.networks.causal import CausalTransformer
from storygen_jax.recipes.joint import sample_outlines
from storygen_jax.recipes.registry import make_roles
from storygen_jax.roles import Role
from storygen_jax.runs.run import Run
from storygen_jax.runtime.backend import enable_compilation_cache, get_activation_dtype
from storygen_jax.runtime.logging import log_info
from storygen_jax.tokens import EOS, NEG_INF, PAD

MAX_TOKENS_PER_SENTENCE = 32
"""The decoding steps allowed for each sentence of `decode.sentences`."""


class Hypothesis(NamedTuple):
    """One decoded sequence.

    Attributes:
        tokens: Token ids that end in EOS.
        score: The log-probability, including decoding penalties.
        is_truncated: Whether the sequence reached the step limit.
    """

    tokens: list[int]
    score: float
    is_truncated: bool


class Engine:
    """Runs the roles of a trained model.

    Args:
        run: The run or export.
        variables: Its parameters.
        dtype: Precision of the matrix products.
        batch_tokens: Tokens per device in a batch of a search; 0 for the backend's default.

    Attributes:
        run: The run or export.
        codec: Its codec.
        settings: Its settings.
        roles: Its roles, by name.
    """

    def __init__(
        self, run: Run, variables: ModelVariables, dtype: DTypeLike = jnp.float32, batch_tokens: int = 0
    ) -> None:
        enable_compilation_cache()
        self.run = run
        self.codec = run.codec
        self.settings = run.settings
        self.roles = make_roles(run.settings, run.codec, dtype)
        self._dtype = dtype
        self._batch_tokens = batch_tokens
        self.set_variables(variables)
        self._jit_search = jax.jit(self._search_batch, static_argnums=(0, 1, 2))
        self._jit_sample_outlines = jax.jit(self._sample_outline_batch, static_argnums=0)
        self._jit_score = jax.jit(
            lambda role_name, *args: self._get_prompt_role(role_name).compute_log_probabilities(*args),
            static_argnums=0,
        )

    def set_variables(self, variables: ModelVariables) -> None:
        """Replaces the parameters with `variables`, without recompiling."""
        kernel_dtype = get_activation_dtype(self._dtype)
        if kernel_dtype != jnp.float32:
            variables = jax.tree.map_with_path(
                lambda path, array: array.astype(kernel_dtype) if path[-1].key == "kernel" else array,
                variables,
            )
        self._params_keys = set(variables.params)
        self._batcher = Batcher(variables, self.settings.mesh, self._batch_tokens)

    def has_role(self, role_name: str) -> bool:
        """Returns whether the model has the role `role_name` and its parameters."""
        return role_name in self.roles and self.roles[role_name].params_key in self._params_keys

    def generate_tokens(
        self,
        role_name: str,
        examples: Sequence[Example],
        settings: DecodeSettings,
        count: int,
        seed: int,
        allow_empty: bool = False,
    ) -> list[list[list[int]]]:
        """Calls `search_hypotheses`, and returns the tokens of each example's `count` best hypotheses."""
        outputs = self.search_hypotheses(role_name, examples, settings, count, seed, allow_empty)
        return [[hypothesis.tokens for hypothesis in hypotheses[:count]] for hypotheses in outputs]

    def search_hypotheses(
        self,
        role_name: str,
        examples: Sequence[Example],
        settings: DecodeSettings,
        count: int,
        seed: int,
        allow_empty: bool = False,
    ) -> list[list[Hypothesis]]:
        """Decodes the target of a role.

        Args:
            role_name: Key of `roles`.
            examples: Inputs. A source column that an example lacks is an empty text.
            settings: Search method, constraints and penalties.
            count: Minimum number of hypotheses for each example.
            seed: Sampling seed.
            allow_empty: Whether a hypothesis may consist of EOS alone.

        Returns:
            For each example, all hypotheses, best first. Samples are ranked by minimum Bayes risk.
        """
        require(
            self._can_count_sentences(role_name) or not settings.sentences,
            "sentences applies only to stories, and only to a model with data.mark_sentences",
        )
        context_length = self.codec.context_length
        require(
            not context_length or settings.max_length < context_length,
            f"max_length must be below the base model's context length of {context_length:,} tokens, "
            f"got {settings.max_length:,}",
        )
        hypothesis_count = max(count, settings.beam_size if settings.method == "beam" else settings.samples)
        token_biases = self._compute_token_biases(settings)
        # Settings that are passed as arrays are zeroed, so that changing them does not recompile.
        dynamic_settings = dict.fromkeys(("surprise", "stop_penalty", "reuse_penalty", "guidance"), 0)
        static_settings = override_settings(
            settings,
            {**dynamic_settings, "rerank": False, "beam_size": hypothesis_count, "samples": hypothesis_count},
        )

        def search_batch(
            variables: ModelVariables,
            batch: Batch,
            guidance_tokens: Array,
            example_seeds: Array,
            copy_source: Array,
            **constraints: Array,
        ) -> Hypotheses:
            steering = SteeringParams(*token_biases, guidance_tokens, np.float32(settings.guidance))
            static_arguments = (role_name, static_settings, allow_empty)
            return self._jit_search(
                *static_arguments,
                variables,
                batch,
                steering,
                np.uint32(seed),
                example_seeds,
                copy_source,
                Constraints(**constraints),
            )

        role = self.roles[role_name]
        sources = _select_columns([example.columns for example in examples], role.sources)
        constraint_names = [
            name for name in Constraints._fields if any(getattr(example, name) for example in examples)
        ]
        if self.codec.settings.cased:
            # Most prompts contain a name, and one compiled program should serve all.
            constraint_names = list(dict.fromkeys(["completion_tokens", *constraint_names]))
        arguments = [
            {
                "guidance_tokens": example.guidance_tokens if settings.guidance else (),
                "example_seeds": [_hash_example(source)],
                "copy_source": source[role.sources[0]] if settings.copy_penalty else (),
                **{name: getattr(example, name) for name in constraint_names},
            }
            for example, source in zip(examples, sources, strict=True)
        ]
        prompts = [self._make_prompt(role_name, source) for source in sources]
        step_count = self.get_step_count(role_name, settings)
        # The search runs the same steps for a whole batch, so each output is cut at its own limit afterwards.
        limits = [min(step_count, self._count_free_positions(prompt, 2)) for prompt in prompts]
        cached_token_count = hypothesis_count * step_count
        outputs = self._batcher.map_examples(search_batch, prompts, role_name, cached_token_count, arguments)
        results = []
        for (tokens_KxT, scores_K), limit in zip(outputs, limits, strict=True):
            hypotheses = [
                _make_hypothesis(tokens_T[:limit], float(score))
                for tokens_T, score in zip(tokens_KxT, scores_K, strict=True)
                if score > NEG_INF
            ]
            is_sampled = settings.method == "sample" and len(hypotheses) > 1
            results.append(self._rank_by_consensus(hypotheses) if is_sampled else hypotheses)
        reached_limits = Counter(
            limit
            for hypotheses, limit in zip(results, limits, strict=True)
            if all(hypothesis.is_truncated for hypothesis in hypotheses[:1])
        )
        if (cut_count := reached_limits.pop(step_count, 0)) and (
            role.target in ("story", "ending") and not settings.max_length
        ):
            log_info(
                f"note: {cut_count:,} text(s) reached the default max_length of {step_count - 1:,} tokens, "
                "and may end early"
            )
        if cut_count := reached_limits.total():
            log_info(
                f"note: {cut_count:,} search(es) reached the context length of {context_length:,} tokens"
            )
        return results

    def sample_outlines(
        self, examples: Sequence[EncodedExample], count: int, seed: int
    ) -> list[list[list[int]]]:
        """Returns `count` samples from the planner's unmodified distribution for each of `examples`."""
        sources = _select_columns(examples, self.roles["planner"].sources)
        samples = self._batcher.map_examples(
            functools.partial(self._jit_sample_outlines, count, np.uint32(seed)),
            sources,
            "planner",
            count * self.codec.longest["outline"],
            [{"example_seeds": [_hash_example(source)]} for source in sources],
        )
        return [list(map(_remove_padding, tokens_KxT)) for tokens_KxT in samples]

    def compute_log_probabilities(
        self, role_name: str, examples: Sequence[EncodedExample]
    ) -> list[np.ndarray]:
        """Returns, for each of `examples`, the log-probability of each target token of role `role_name`."""
        role = self.roles[role_name]
        score_batch = functools.partial(self._jit_score, role_name)
        rows = [
            {**self._make_prompt(role_name, sources), role.target: example[role.target]}
            for example, sources in zip(examples, _select_columns(examples, role.sources), strict=True)
        ]
        for row in rows:
            self._count_free_positions(row, 0)
        scores = self._batcher.map_examples(score_batch, rows, "scoring")
        return [values[: len(example[role.target])] for values, example in zip(scores, examples, strict=True)]

    def compute_attention(self, role_name: str, example: EncodedExample) -> np.ndarray | None:
        """Returns the attention [T, S] from the padded target of `example` to its padded first source.

        The result is None if the network of role `role_name` does not expose attention.
        """
        role = self.roles[role_name]
        compute_batch = jax.jit(lambda *args: role.predict(*args).attention_BxTxS)
        return self._batcher.map_examples(
            compute_batch, _select_columns([example], role.columns), "attention"
        )[0]

    def _count_free_positions(self, example: EncodedExample, min_count: int) -> int:
        """Returns how many tokens fit the context after `example`; raises an error below `min_count`."""
        context_length = self.codec.context_length or MAX_INT32
        token_count = sum(map(len, example.values()))
        require(
            token_count + min_count <= context_length,
            f"the input needs {token_count + min_count:,} tokens; "
            f"the base model's context length is {context_length:,}",
        )
        return context_length - token_count

    def _compute_token_biases(self, settings: DecodeSettings) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the `bias_V`, `stop_penalty_V` and `reuse_penalty_V` of `SteeringParams`."""
        # `surprise` is ITF at decoding time: it reweights each token as that loss would.
        bias_V = np.log(itf_weights(self.codec.counts_V, settings.surprise))
        # Most tokens of a pretrained vocabulary occur in no story, and must not receive the rare-token bias.
        bias_V = np.where(self.codec.counts_V > 0, bias_V, np.minimum(bias_V, 0))
        masks = self.codec.token_masks
        stop_penalty_V = np.float32(settings.stop_penalty) * masks.is_sentence_end_V
        return (
            bias_V,
            np.where(masks.is_layout_V, np.float32(-NEG_INF), stop_penalty_V),
            np.float32(settings.reuse_penalty) * masks.is_content_word_V,
        )

    def _make_prompt(self, role_name: str, sources: EncodedExample) -> EncodedExample:
        """Concatenates the sources of a causal network, for fewer batch shapes and less padding."""
        if not isinstance(self.roles[role_name].network, CausalTransformer):
            return sources
        return {"prompt": [token for tokens in sources.values() for token in tokens]}

    def _get_prompt_role(self, role_name: str) -> Role:
        """Returns the role that reads the columns of `_make_prompt`."""
        role = self.roles[role_name]
        return (
            dataclasses.replace(role, sources=("prompt",))
            if isinstance(role.network, CausalTransformer)
            else role
        )

    def _rank_by_consensus(self, hypotheses: list[Hypothesis]) -> list[Hypothesis]:
        """Sorts samples by minimum Bayes risk, with duplicates last."""
        scores = compute_mbr_scores(
            [self.codec.vocabulary.decode(hypothesis.tokens) for hypothesis in hypotheses]
        )
        ranked = [hypotheses[index] for index in np.argsort(-scores, kind="stable")]
        sequences = [hypothesis.tokens for hypothesis in ranked]
        is_duplicate = [sequence in sequences[:index] for index, sequence in enumerate(sequences)]
        return [ranked[index] for index in np.argsort(is_duplicate, kind="stable")]

    def get_step_count(self, role_name: str, settings: DecodeSettings) -> int:
        """Returns the maximum token count, with EOS, that `settings` allows role `role_name`."""
        if settings.max_length:
            return settings.max_length + 1
        requested_steps = min(settings.sentences * MAX_TOKENS_PER_SENTENCE, MAX_TOKENS)
        longest = self.codec.longest
        trained_steps = longest.get(self.roles[role_name].target) or longest["sentence"]
        # Multitask pipelines demote a hypothesis that uses every step, so the longest text needs one more.
        step_count = max(trained_steps + (self.settings.recipe == "multitask"), requested_steps)
        return min(step_count, self.codec.context_length or step_count)

    def _can_count_sentences(self, role_name: str) -> bool:
        return self.roles[role_name].target == "story" and self.codec.settings.mark_sentences

    def _search_batch(
        self,
        role_name: str,
        settings: DecodeSettings,
        allow_empty: bool,
        variables: ModelVariables,
        batch: Batch,
        steering: SteeringParams,
        seed: Array,
        example_seeds_Bx1: Array,
        copy_source_BxS: Array,
        constraints: Constraints,
    ) -> Hypotheses:
        role = self._get_prompt_role(role_name)
        codec = self.codec
        sentence_count = (
            (settings.sentences or codec.sentences) if self._can_count_sentences(role_name) else 1
        )
        processor = LogitsProcessor(
            settings,
            codec.token_masks.is_word_start_V,
            sentence_count,
            copy_source_BxS,
            steering,
            allow_empty,
            0 if sentence_count else codec.fewest_sentences,
            constraints,
        )
        decoder = role.make_decoder(variables, batch)
        step_count = self.get_step_count(role_name, settings)
        if settings.method == "beam":
            return beam_search(decoder, settings.beam_size, step_count, settings.length_penalty, processor)
        keys_B = _derive_keys(seed, example_seeds_Bx1)
        distribution = (settings.temperature, settings.top_k, settings.top_p)
        return sample_sequences(decoder, keys_B, settings.samples, step_count, *distribution, processor)

    def _sample_outline_batch(
        self, count: int, seed: Array, variables: ModelVariables, batch: Batch, example_seeds: Array
    ) -> Array:
        keys_B = _derive_keys(seed, example_seeds)
        max_length = self.codec.longest["outline"]
        return sample_outlines(
            self.roles["planner"], variables, batch, keys_B, count, max_length
        ).tokens_BxKxT


def _select_columns(examples: Sequence[EncodedExample], names: Sequence[str]) -> list[EncodedExample]:
    return [{name: example.get(name, [EOS]) for name in names} for example in examples]


def _hash_example(example: EncodedExample) -> int:
    """Returns a seed that depends on the tokens of `example`, and so not on its index in a batch."""
    return zlib.crc32(repr(list(example.values())).encode()) >> 1


def _derive_keys(seed: Array, example_seeds_Bx1: Array) -> Array:
    return jax.vmap(functools.partial(jax.random.fold_in, jax.random.key(seed)))(example_seeds_Bx1[:, 0])


def _make_hypothesis(tokens_T: np.ndarray, score: float) -> Hypothesis:
    """Returns the hypothesis of padded `tokens_T`. One that fills every position is ended with EOS."""
    return Hypothesis([*_remove_padding(tokens_T)[:-1], EOS], score, bool(tokens_T[-1] != PAD))


def _remove_padding(tokens_T: np.ndarray) -> list[int]:
    return tokens_T[tokens_T != PAD].tolist()
