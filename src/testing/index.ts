export { CheckFailed, checkHandler, type CheckOptions, type CheckSummary } from "./checkHandler.js"
export { type ContractTest, storageContract } from "./contract/index.js"
export { type Consumer, deliver, recordEffect, type Report } from "./deliver.js"
export { type ChooseFault, faultyStorage, type StorageFault } from "./faults.js"
export {
  type Delivery,
  type DeliveryFault,
  type Moment,
  type Schedule,
  type ScheduleOptions,
  schedules,
  storageFaults
} from "./schedules.js"
export { type TestQueue, transportContract } from "./transportContract.js"
