"""MoELayer, which picks a runner for each call."""

import torch

from moefuse._arguments import require_type
from moefuse.compat._checks import member, refuse_given
from moefuse.compat._shortcuts import perform
from moefuse.compat.flashinfer.fused_moe._configs import (
    DEFAULT_BACKENDS,
    PACK_FIELDS,
    MoEActivationPack,
    MoEConfig,
    MoEWeightPack,
)
from moefuse.compat.flashinfer.fused_moe._cutlass_backends import CutlassFp8BlockConfig
from moefuse.compat.flashinfer.fused_moe._trtllm_call import Result
from moefuse.compat.flashinfer.fused_moe.runners import RUNNERS, MoERunner
from moefuse.compat.flashinfer.tllm_enums import RoutingInputMode

__all__ = ["MoELayer"]


class MoELayer:
    """Runs a config on `device`, or without one wherever the packs are.

    Every back end ends in the same kernels, so there is no race: a call takes the first candidate
    that accepts its routing mode and has a view in the weight pack.
    """

    def __init__(self, config: MoEConfig, device: torch.device | str | None = None) -> None:
        require_type("config", config, MoEConfig)
        self.config = config
        self.runners: list[MoERunner] = []
        self._winner: str | None = None
        reasons = []
        # 0.7.8's default has one more.
        more = [CutlassFp8BlockConfig()] if config.backend == DEFAULT_BACKENDS else []
        for candidate in (*config.backend, *more):
            try:
                if type(candidate) not in RUNNERS:
                    raise NotImplementedError("moefuse has no runner for it")
                runner = RUNNERS[type(candidate)](config, device)
                runner.check_support()
                self.runners.append(runner)
            except NotImplementedError as reason:
                reasons.append(f"\n  {candidate!r}: {reason}")
        if not self.runners:
            raise NotImplementedError(f"no back end of the config is usable{''.join(reasons)}")
        self.device = self.runners[0].device

    @property
    def winner_backend(self) -> str | None:
        """The key of the view that the last call used."""
        return self._winner

    def reset_winner(self) -> None:
        self._winner = None

    def __call__(self, act_pack: MoEActivationPack, weight_pack: MoEWeightPack) -> Result:
        """BF16 [T, H], or with `do_finalize=False` the list of three."""
        require_type("act_pack", act_pack, MoEActivationPack)
        require_type("weight_pack", weight_pack, MoEWeightPack)
        mode, views = act_pack.routing_input_mode, weight_pack.native_views
        for runner in self.runners:
            if runner.backend_key in views and mode in runner.supported_routing_modes:
                break
        else:
            raise self._refusal(mode, weight_pack)
        view = views[runner.backend_key]
        if not PACK_FIELDS.isdisjoint(view):
            refuse_given(view, *PACK_FIELDS)
        call = {**view, **vars(act_pack)}
        result: Result = perform(runner._translate_packs, call, runner._names, tuple(view))
        self._winner = runner.backend_key
        return result

    def _refusal(self, given: RoutingInputMode, weight_pack: MoEWeightPack) -> Exception:
        mode = member("routing_input_mode", given, RoutingInputMode)
        able = [each.backend_key for each in self.runners if mode in each.supported_routing_modes]
        if able:
            return KeyError(
                f"no view for any of {able}; the pack has {list(weight_pack.native_views)}"
            )
        keys = [each.backend_key for each in self.runners]
        return NotImplementedError(f"routing_input_mode is {mode.name}; none of {keys} takes it")
