"""Negative log-likelihoods in Numba, for the peers. Some also return an analytic gradient.

Each takes a vector of parameters, in the order of its case's bounds, and then one group's columns.
"""

import numba
import numpy as np

jit_compile = numba.njit(fastmath=True, error_model="numpy")


@jit_compile
def compute_hybrid_loss_and_gradient(x, chosen, other, reward, train):
    c, alpha, w = x
    power = 3.0**c
    # One column for each option. The rows are the average reward, its derivatives with respect to alpha and w, the
    # decayed total reward, and its derivative with respect to alpha.
    state = np.zeros((5, 4))
    state[0], state[3] = reward[0], reward[0]
    loss = d_c = d_alpha = d_w = 0.0
    for t in range(1, reward.size):
        k, j = chosen[t], other[t]
        average_difference, total_difference = state[0, k] - state[0, j], state[3, k] - state[3, j]
        value_difference = w * average_difference + (1 - w) * total_difference
        logit = (power - 1) * value_difference
        smaller_odds = np.exp(-abs(logit))
        loss += np.log1p(smaller_odds) - min(logit, 0.0)
        residual = (smaller_odds if logit > 0 else 1.0) / (1 + smaller_odds)
        d_c -= residual * value_difference
        d_alpha -= residual * (w * (state[1, k] - state[1, j]) + (1 - w) * (state[4, k] - state[4, j]))
        d_w -= residual * (average_difference - total_difference + w * (state[2, k] - state[2, j]))
        if train[t]:
            prediction_error = reward[t] - (w * state[0, k] + (1 - w) * state[3, k])
            state[1, k] += prediction_error - alpha * (w * state[1, k] + (1 - w) * state[4, k])
            state[2, k] += alpha * (state[3, k] - state[0, k] - w * state[2, k])
            state[0, k] += alpha * prediction_error
            for i in range(4):
                state[4, i] = (1 - alpha) * state[4, i] - state[3, i]
                state[3, i] *= 1 - alpha
            state[3, k] += reward[t]
    return loss, np.array([d_c * power * np.log(3.0), d_alpha * (power - 1), d_w * (power - 1)])


@jit_compile
def compute_hybrid_loss(x, chosen, other, reward, train):
    c, alpha, w = x
    beta = 3.0**c - 1
    average, total, loss = np.full(4, reward[0]), np.full(4, reward[0]), 0.0
    for t in range(1, reward.size):
        k, j = chosen[t], other[t]
        logit = beta * (w * (average[k] - average[j]) + (1 - w) * (total[k] - total[j]))
        loss += np.log1p(np.exp(-abs(logit))) - min(logit, 0.0)
        if train[t]:
            average[k] += alpha * (reward[t] - (w * average[k] + (1 - w) * total[k]))
            for i in range(4):
                total[i] *= 1 - alpha
            total[k] += reward[t]
    return loss


@jit_compile
def compute_vpp_loss(x, deck, amount_won, amount_lost):
    exponent, learning_rate, decay, w, lam, c, gain_increment, loss_increment = x
    beta, expectancy, perseverance, logits, loss = 3.0**c - 1, np.zeros(4), np.zeros(4), np.empty(4), 0.0
    for t in range(deck.size):
        k, outcome = deck[t] - 1, (amount_won[t] + amount_lost[t]) / 100
        for i in range(4):
            logits[i] = beta * (w * expectancy[i] + (1 - w) * perseverance[i])
            perseverance[i] *= decay
        max_logit, normalizer = logits.max(), 0.0
        for i in range(4):
            normalizer += np.exp(logits[i] - max_logit)
        loss += np.log(normalizer) + max_logit - logits[k]
        utility = abs(outcome) ** exponent * (-lam if outcome < 0 else np.sign(outcome))
        expectancy[k] += learning_rate * (utility - expectancy[k])
        perseverance[k] += loss_increment if outcome < 0 else gain_increment
    return loss


@jit_compile
def compute_softplus(x):
    return max(x, 0.0) + np.log1p(np.exp(-abs(x)))


@jit_compile
def compute_two_step_loss(x, choice1, state2, choice2, reward):
    beta, alpha, lam, w = x
    q1, q2, loss = np.zeros(2), np.zeros((2, 2)), 0.0
    for t in range(reward.size):
        action1, state, action2 = choice1[t] - 1, state2[t] - 1, choice2[t] - 1
        model_based_difference = 0.4 * (
            max(q2[action1, 0], q2[action1, 1]) - max(q2[1 - action1, 0], q2[1 - action1, 1])
        )
        loss += compute_softplus(-beta * (w * model_based_difference + (1 - w) * (q1[action1] - q1[1 - action1])))
        loss += compute_softplus(beta * (q2[state, 1 - action2] - q2[state, action2]))
        prediction_error = reward[t] - q2[state, action2]
        q1[action1] += alpha * (q2[state, action2] - q1[action1] + lam * prediction_error)
        q2[state, action2] += alpha * prediction_error
    return loss


@jit_compile
def compute_wiener_loss(x, response, rt):
    """Sum the small-time or large-time series of Navarro and Fuss (2009), with its leading exponential factored out."""
    v, a, z, t0 = x
    loss = 0.0
    for i in range(rt.size):
        t, series = rt[i] - t0, 0.0
        u, w, drift = t / a**2, 1 - z if response[i] else z, -v if response[i] else v
        if u < 1 / 3:
            for k in range(-2, 3):
                series += (w + 2 * k) * np.exp(-2 * k * (k + w) / u)
            leading_exponent, series = w**2 / (2 * u), series / np.sqrt(2 * np.pi * u**3)
        else:
            leading_exponent = np.pi**2 * u / 2
            for k in range(1, 4):
                series += np.pi * k * np.exp((1 - k**2) * leading_exponent) * np.sin(k * np.pi * w)
        loss += leading_exponent - np.log(series / a**2) + drift * a * w + v**2 * t / 2
    return loss


@jit_compile
def compute_markov_loss(x, y):
    stay0, stay1, mu0, mu1, sd0, sd1 = x
    state0_probability, loss = 0.5, y.size * np.log(2 * np.pi) / 2
    for value in y:
        joint0 = state0_probability * np.exp(-0.5 * ((value - mu0) / sd0) ** 2) / sd0
        joint1 = (1 - state0_probability) * np.exp(-0.5 * ((value - mu1) / sd1) ** 2) / sd1
        loss -= np.log(joint0 + joint1)
        state0_probability = (joint0 * stay0 + joint1 * (1 - stay1)) / (joint0 + joint1)
    return loss


@jit_compile
def compute_logistic_loss_and_gradient(coefficients, design_matrix, sign):
    logits = sign * (design_matrix @ coefficients)
    smaller_odds = np.exp(-np.abs(logits))
    return (
        np.sum(np.log1p(smaller_odds) - np.minimum(logits, 0.0)),
        -(sign * np.where(logits > 0, smaller_odds, 1.0) / (1 + smaller_odds)) @ design_matrix,
    )


@jit_compile
def compute_normal_loss_and_gradient(x, y):
    mu, sd = x
    z = (y - mu) / sd
    sum_of_squares = np.sum(z**2)
    return (
        y.size * np.log(sd * np.sqrt(2 * np.pi)) + sum_of_squares / 2,
        np.array([-z.sum(), y.size - sum_of_squares]) / sd,
    )


@jit_compile
def compute_weibull_loss_and_gradient(x, times):
    shape, scale = x
    loss = times.size * np.log(scale / shape)
    d_shape, d_scale = -times.size / shape, 0.0
    for t in times:
        z = np.log(t / scale)
        cumulative_hazard = np.exp(shape * z)
        loss += cumulative_hazard - (shape - 1) * z
        d_shape += (cumulative_hazard - 1) * z
        d_scale += 1 - cumulative_hazard
    return loss, np.array([d_shape, d_scale * shape / scale])
