// Loaded before anything else in a worker, this sets its wall clock off by CLOCK_OFFSET milliseconds.
const offset = Number(process.env["CLOCK_OFFSET"])
const trueNow = Date.now

Date.now = () => trueNow() + offset
globalThis.Date = new Proxy(Date, {
  construct: (target, args, newTarget) => Reflect.construct(target, args.length === 0 ? [Date.now()] : args, newTarget)
})
Object.defineProperty(performance, "timeOrigin", { value: performance.timeOrigin + offset })
