import type { HttpClient } from "@effect/platform/HttpClient"

/** Every client keeps the two functions that `HttpClient.makeWith` was given, in fields that its type hides. */
export interface ClientHalves {
  readonly preprocess: HttpClient.Preprocess<unknown, unknown>
  readonly postprocess: HttpClient.Postprocess<unknown, unknown>
}
