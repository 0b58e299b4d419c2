"""What planning needs at γ = 1, where a return is finite only if the episode ends or goes idle."""

from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from qfleet_core.errors import BadInputError
from qfleet_core.spec import Array
from qfleet_learner.mdp import MDP


def idle_actions(mdp: MDP) -> Array:
    """The actions by which play can go on for ever at no reward. -> [A, S]"""
    return _endless(mdp, mdp.rewards == 0)


def with_stopping(mdp: MDP, idle: Array) -> MDP:
    """The same problem, with a last action that ends the episode wherever idling is possible.

    Idling and stopping are both worth 0, so some best policy now ends every episode. Elsewhere
    the new action repeats action 0. Refuses a problem whose values may be infinite.
    """
    _refuse_paying_loops(mdp)
    stops = idle.any(0)
    last = sparse.diags_array(1.0 - stops) @ mdp.continuation[: mdp.states]
    last.eliminate_zeros()
    return replace(
        mdp,
        continuation=sparse.vstack([mdp.continuation, last], format="csr"),
        rewards=np.vstack([mdp.rewards, np.where(stops, 0, mdp.rewards[0])]),
        terminates=np.vstack([mdp.terminates, stops | mdp.terminates[0]]),
    )


def ending_policy(mdp: MDP, allowed: Array) -> Array:
    """Allowed actions under which every episode ends. [A, S] -> [S]

    Each may bring the end one step nearer, so no loop can hold the agent for ever.
    """
    rows, targets = mdp.continuation.nonzero()
    sources, usable = rows % mdp.states, allowed.ravel()[rows]
    backwards = _graph(targets[usable], sources[usable], mdp.states)
    exits = np.flatnonzero((allowed & mdp.terminates).any(0))
    distance = 1 + csgraph.dijkstra(backwards, indices=exits, unweighted=True, min_only=True)
    if (trapped := np.flatnonzero(np.isinf(distance))).size:
        raise BadInputError(
            f"gamma=1 gives state {trapped[0]} no finite value: from there the episode never "
            "ends, and the costs never stop. Use a gamma below 1."
        )
    nearer = mdp.terminates.flatten()
    nearer[rows[distance[targets] < distance[sources]]] = True
    candidates = allowed & nearer.reshape(allowed.shape)
    policy: Array = np.where(candidates, mdp.expected(distance), np.inf).argmin(0)
    return policy


def _refuse_paying_loops(mdp: MDP) -> None:
    """Looks for a positive reward inside an end component: a part that play need never leave."""
    rows, targets = mdp.continuation.nonzero()
    sources, looping = rows % mdp.states, ~mdp.terminates
    while (looping & (mdp.rewards > 0)).any():
        looping = _endless(mdp, looping)
        usable = looping.ravel()[rows]
        graph = _graph(sources[usable], targets[usable], mdp.states)
        _, component = csgraph.connected_components(graph, connection="strong")
        leaving = rows[usable & (component[sources] != component[targets])]
        if not leaving.size and (paying := np.argwhere(looping & (mdp.rewards > 0))).size:
            action, state = paying[0]
            raise BadInputError(
                f"gamma=1 may give infinite values: action {action} in state {state} pays "
                f"{mdp.rewards[action, state]:g}, and can be taken again and again without the "
                "episode ending. Use a gamma below 1."
            )
        looping.flat[leaving] = False


def _endless(mdp: MDP, allowed: Array) -> Array:
    """The allowed actions with which play is sure to go on for ever. [A, S] -> [A, S]"""
    allowed = allowed & ~mdp.terminates
    while (risky := allowed & (mdp.expected(np.where(allowed.any(0), 0.0, 1.0)) > 0)).any():
        allowed &= ~risky
    return allowed


def _graph(sources: Array, targets: Array, states: int) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(sources)), (sources, targets)), shape=(states, states))
