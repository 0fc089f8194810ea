-- Argo CD's health of a ProfilingPolicy or a PodProfilingPolicy. It needs no open libraries.
local over_budget_is_degraded = true

local status = obj.status or {}
local true_conditions = {}
for _, condition in ipairs(status.conditions or {}) do
  if condition.status == "True" then
    true_conditions[condition.type] = condition
  end
end

local function health(verdict, condition)
  return { status = verdict, message = condition.reason .. ": " .. (condition.message or "") }
end

-- After an edit, the conditions are still those of the generation before.
if status.observedGeneration ~= obj.metadata.generation then
  return { status = "Progressing", message = "Waiting for the operator to see this generation." }
end
if true_conditions.Stalled then
  return health("Degraded", true_conditions.Stalled)
end
if over_budget_is_degraded and true_conditions.OverBudget then
  return health("Degraded", true_conditions.OverBudget)
end
if true_conditions.Reconciling then
  return health("Progressing", true_conditions.Reconciling)
end

local ready = true_conditions.Ready
if not ready then
  return { status = "Progressing", message = "Waiting for the Ready condition." }
end
if ready.reason == "Suspended" then
  return health("Suspended", ready)
end
-- The policy is in force. A breach leaves it healthy, and is what its message should tell.
return health("Healthy", true_conditions.OverBudget or true_conditions.SamplesDropped or ready)
