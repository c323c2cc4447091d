import { inject } from "vitest"
import { scenarioOn } from "./harness.js"

export const sharedUrl = () => inject("postgresUrl")

/** A test on the shared Postgres. */
export const scenario = scenarioOn(sharedUrl)

/** The shared Postgres, with a setting for each new connection. */
export const urlWith = (setting: string) => `${sharedUrl()}?options=${encodeURIComponent(`-c ${setting}`)}`
