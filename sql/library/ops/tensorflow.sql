-- TensorFlow's ops, debug ops and names. core/catalogue.sql says what each column means.

INSERT INTO op_kinds BY NAME
SELECT 'tensorflow' AS framework, kind, unnest(_core_split_words(op_types)) AS op_type
FROM (VALUES
    ('constant', 'Const HostConst'),
    ('feed', '_Arg'),
    ('argument', 'Placeholder PlaceholderV2'),
    ('source', 'IteratorGetNext* MultiDeviceIteratorGetNextFromShard QueueDequeue* PyFunc PyFuncStateless EagerPyFunc
        RestoreV2 ParseExample ParseExampleV2 DecodeRaw'),
    ('identity', 'Identity RefIdentity DebugGradientIdentity DebugGradientRefIdentity'),
    ('tuple', 'IdentityN'),
    ('send', '_Send _HostSend _Retval'),
    ('receive', '_Recv _HostRecv'),
    ('enter', 'Enter RefEnter'),
    ('next_turn', 'NextIteration RefNextIteration'),
    ('merge', 'Merge RefMerge _XlaMerge'),
    ('switch', 'Switch RefSwitch _SwitchN'),
    ('exit', 'Exit RefExit'),
    ('control', 'While StatelessWhile If StatelessIf Case StatelessCase'),
    ('call', 'PartitionedCall __inference_* __forward_*'),
    ('stateful_call', 'StatefulPartitionedCall XlaLaunch* _XlaLaunch* _XlaRun*'),
    ('variable', 'Variable VariableV2'),
    ('handle', 'VarHandleOp'),
    ('temporary', 'TemporaryVariable'),
    ('read', 'ReadVariableOp'),
    ('read_part', 'ResourceGather ResourceGatherNd'),
    ('put', 'StackPush* TensorArrayWrite* TensorArrayScatter* TensorArraySplit* TensorArrayUnpack'),
    ('take', 'StackPop* TensorArrayRead* TensorArrayGather* TensorArrayConcat* TensorArrayPack'),
    ('gradient_array', 'TensorArrayGrad*'),
    ('list', 'TensorList*'),
    ('cast', 'Cast'),
    ('mean', 'Mean'),
    ('product', 'Mul'),
    ('softmax', 'Softmax LogSoftmax SparseSoftmax SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits'),
    ('discard', 'All Any ArgMax ArgMin AudioSummary AudioSummaryV2 BroadcastGradientArgs HistogramSummary ImageSummary
        InTopK InTopKV2 IsVariableInitialized LogicalAnd LogicalNot LogicalOr MergeSummary NoOp OnesLike Rank Save
        SaveSlices SaveV2 Shape ShapeN Size TensorListElementShape TensorListLength VarIsInitializedOp VariableShape
        Where WriteAudioSummary WriteHistogramSummary WriteImageSummary ZerosLike _XlaCompile'),
    ('collective', 'CollectiveAllToAllV2 CollectiveGatherV2 CollectiveReduceScatterV2 CollectiveReduceV2
        NcclAllReduce'),
    ('move', 'BatchToSpaceND BroadcastTo ClipByValue Concat ConcatV2 DepthToSpace DestroyTemporaryVariable Diag DiagPart
        DynamicPartition DynamicStitch EnsureShape ExpandDims ExtractImagePatches Fill Gather GatherNd GatherV2
        MatrixBandPart MatrixDiag MatrixDiagPart MatrixDiagPartV3 MatrixDiagV3 MatrixSetDiag MatrixSetDiagV3 Maximum
        Minimum MirrorPad OneHot OptionalFromValue OptionalGetValue Pack Pad PadV2 PlaceholderWithDefault
        PreventGradient Print Reshape Reverse ReverseSequence ReverseV2 Roll Slice Snapshot SpaceToBatchND SpaceToDepth
        SparseToDense Split SplitV Squeeze StopGradient StridedSlice TensorScatterUpdate Tile TopKV2 Transpose Unique
        Unpack'),
    ('total', 'Abs AccumulateNV2 Add AddN AddV2 AvgPool AvgPool3D BatchMatMul BatchMatMulV2 BatchMatMulV3 BiasAdd Conv
        Conv2D Conv3D Cumsum DepthwiseConv2dNative Einsum Elu L2Loss LeakyRelu MatMul MaxPool MaxPool3D Neg Relu Relu6
        ResizeBilinear ResizeNearestNeighbor SegmentSum Selu Sigmoid SparseTensorDenseMatMul Square SquaredDifference
        Sub Sum Tanh UnsortedSegmentSum'),
    ('compute', 'Angle ApproximateEqual Asinh Atan Atan2 Betainc Bincount Bitcast Bucketize Ceil
        Complex ComplexAbs Conj ConjugateTranspose Conv2DBackpropFilter Conv2DBackpropInput
        Conv3DBackpropFilterV2 Conv3DBackpropInputV2 Cos CropAndResize Cross Cumprod CumulativeLogsumexp
        DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNativeBackpropInput DivNoNan Erf Erfc EuclideanNorm FFT FFT2D
        FFT3D Floor FusedBatchNorm FusedBatchNormGradV2 FusedBatchNormGradV3 FusedBatchNormV2 FusedBatchNormV3 IFFT
        IFFT2D IFFT3D IRFFT IRFFT2D Igamma Igammac Imag LRN LinSpace LogMatrixDeterminant LoopCond MatrixDeterminant
        MatrixInverse MatrixSolve MatrixTriangularSolve Max Min MulNoNan Multinomial NonMaxSuppressionV3
        NonMaxSuppressionV4 NonMaxSuppressionV5 Polygamma Prod Qr RFFT RFFT2D Range Real ResizeBicubic Rint Round
        ScatterNd SegmentMax SegmentMean SegmentMin SegmentProd Sign Sin Softsign SparseSegmentMean
        SparseSegmentSqrtN SparseSegmentSum StatelessMultinomial Tan TensorScatterAdd TensorScatterMax
        TensorScatterMin TensorScatterSub UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd Xlog1py Zeta
        _Fused* _Mkl* _UnaryOpsComposition')
) listed(kind, op_types);

-- The ops for which it matters what each input is, or where the result is finite.
INSERT INTO op_kinds BY NAME
SELECT
    'tensorflow' AS framework, kind, domain,
    _core_split_words(roles) AS operands,
    unnest(_core_split_words(op_types)) AS op_type
FROM (VALUES
    ('logarithm', 'value', 'positive', 'Log'),
    ('logarithm', 'factor value', 'positive', 'Xlogy'),
    ('root', 'value', 'positive', 'Sqrt Rsqrt'),
    ('compute', 'value', 'above_bound', 'Log1p Lgamma Digamma Acosh'),
    ('compute', 'value', 'unit_range', 'Acos Asin Atanh Erfinv Ndtri'),
    ('compute', 'value', 'below_bound', 'Exp Expm1 Softplus'),
    ('compute', 'value', 'near_zero', 'Sinh Cosh'),
    ('compute', 'value', 'definite', 'Cholesky'),
    ('compute', 'value', 'distinct_spectrum', 'SelfAdjointEigV2 Svd'),
    ('compute', 'value', 'alignable', 'CTCLoss CTCLossV2'),
    ('compute', 'dividend divisor', NULL, 'RealDiv Div FloorDiv FloorMod Mod Xdivy'),
    ('compute', 'divisor', NULL, 'Reciprocal Inv'),
    ('power', 'base exponent', NULL, 'Pow'),
    ('select', 'condition if_true if_false', NULL, 'Select SelectV2'),
    ('discard', 'tested', NULL, 'IsFinite IsInf IsNan'),
    ('discard', 'shown', NULL, 'AsString Assert Equal Greater GreaterEqual Less LessEqual NotEqual PrintV2 ScalarSummary
        StringFormat TensorSummary TensorSummaryV2 WriteScalarSummary WriteSummary'),
    ('move', 'guarded', NULL, 'CheckNumerics CheckNumericsV2'),
    ('write', 'variable value', NULL, 'Assign AssignVariableOp'),
    ('write', 'variable increment', NULL, 'AssignAdd AssignSub AssignAddVariableOp AssignSubVariableOp'),
    ('write', 'variable begin end strides value', NULL, 'StridedSliceAssign ResourceStridedSliceAssign')
) listed(kind, roles, domain, op_types);

-- The gradient ops that are named after their forward op.
INSERT INTO op_kinds BY NAME
SELECT 'tensorflow' AS framework, forward || 'Grad' AS op_type, 'compute' AS kind, forward AS gradient_of,
    CASE forward WHEN 'Sqrt' THEN ['divisor', 'gradient'] END AS operands
FROM unnest(_core_split_words(
    'AvgPool AvgPool3D BiasAdd Cholesky Elu FusedBatchNorm Inv LRN LeakyRelu MaxPool MaxPool3D MirrorPad Reciprocal Relu
    Relu6 ResizeBicubic ResizeBilinear ResizeNearestNeighbor Rsqrt Selu Sigmoid Softplus Softsign Sqrt StridedSlice Tanh
    Tile'
)) listed(forward);

-- The ops that write some elements of a variable.
INSERT INTO op_kinds BY NAME
SELECT 'tensorflow' AS framework, family || operation AS op_type, 'write' AS kind,
    _core_split_words('variable indices value') AS operands
FROM unnest(_core_split_words('Scatter ScatterNd ResourceScatter ResourceScatterNd')) families(family),
    unnest(_core_split_words('Add Sub Mul Div Min Max Update')) operations(operation);

-- The optimizer ops. Their inputs are the variable, then some variables of the optimizer's own, then some settings such
-- as the learning rate, and then the gradient.
INSERT INTO op_kinds BY NAME
SELECT 'tensorflow' AS framework, family || optimizer AS op_type, 'write' AS kind,
    _core_split_words('variable ' || repeat('state ', states) || repeat('setting ', settings) || 'gradient') AS operands
FROM unnest(_core_split_words('Apply SparseApply ResourceApply ResourceSparseApply')) families(family), (VALUES
    ('GradientDescent', 0, 1), ('ProximalGradientDescent', 0, 3), ('Momentum', 1, 1), ('KerasMomentum', 1, 1),
    ('Adagrad', 1, 1), ('AdagradV2', 1, 2), ('ProximalAdagrad', 1, 3), ('AddSign', 1, 4), ('PowerSign', 1, 4),
    ('AdagradDA', 2, 0), ('Ftrl', 2, 0), ('FtrlV2', 2, 0), ('Adadelta', 2, 3), ('RMSProp', 2, 4), ('AdaMax', 2, 5),
    ('Adam', 2, 6), ('CenteredRMSProp', 3, 4), ('AdamWithAmsgrad', 3, 6)
) optimizers(optimizer, states, settings);

-- The linear ops and the activation functions, which health looks for in layers.
UPDATE op_kinds SET curve = listed.curve
FROM (VALUES
    ('linear', '(Batch)?MatMul.*|Einsum|Conv([23]D.*)?|DepthwiseConv2dNative.*|_Fused.|_Mkl.'),
    ('rectified', 'Relu6?'),
    ('tanh', 'Tanh'),
    ('sigmoid', 'Sigmoid'),
    ('exponential', 'Exp')
) listed(curve, pattern)
WHERE framework = 'tensorflow' AND regexp_full_match(op_type, pattern);

INSERT INTO debug_ops
SELECT
    'tensorflow', mode, detail,
    'tensor_debug_mode FULL_HEALTH counts NaN, infinities and zeros, and FULL_TENSOR records the values.'
FROM (VALUES
    ('NO_TENSOR', 0), ('SHAPE', 1), ('CURT_HEALTH', 3), ('CONCISE_HEALTH', 4)
) listed(mode, detail);

INSERT INTO debug_ops VALUES
    ('tensorflow', 'DebugNanCount', 2,
        'DebugNumericSummary also counts infinities, and DebugIdentity records the values.'),
    ('tensorflow', 'FULL_HEALTH', 5, 'tensor_debug_mode FULL_TENSOR records the values.'),
    ('tensorflow', 'DebugNumericSummary', 6, 'DebugIdentity records the values.'),
    ('tensorflow', 'DebugIdentity', 7, NULL),
    ('tensorflow', 'FULL_TENSOR', 7, NULL);

INSERT INTO _core_problem_kinds VALUES
    ('tensorflow', 'circular_buffer', 'start_missing'),
    ('tensorflow', 'buffer_not_written', 'all_missing'),
    ('tensorflow', 'still_listening', 'growing'),
    ('tensorflow', 'job_went_on', 'growing'),
    ('tensorflow', 'end_of_data', 'data_exhausted');

INSERT INTO _core_problem_kinds
SELECT 'tensorflow', kind, 'training_hidden'
FROM unnest(_core_split_words('filtered complex_weights traced_before other_back_end no_step unfinished_call')) t(kind);

INSERT INTO _core_name_rules VALUES
    -- A node that the runtime put in place of a fed tensor. The groups are that tensor's node and slot.
    ('tensorflow', 'feed', '(?s)^_arg_(.+)_([0-9]+)_[0-9]+$'),
    ('tensorflow', 'feed', '(?s)^_recv_(.+)_([0-9]+)$'),
    -- A node that the runtime numbers afresh for each placement, so that equal names need not mean the same tensor.
    ('tensorflow', 'renumbered', '/_[0-9]+$'),
    -- The attributes of a node whose inputs are floats.
    ('tensorflow', 'takes_floats', '"(T|dtype)": "b?(float|complex)'),
    -- The attributes of a linear op that the runtime has fused with a rectifier.
    ('tensorflow', 'rectifies', '"fused_ops": \[[^]]*"Relu6?"'),
    -- One part of a name, which is the scope of a loop, a branch, a replica or a rewrite, and so is not a layer.
    ('tensorflow', 'added_scope',
        '^(?:(?:while|cond|replica)(?:_[0-9]+)?|eager|ConstantFolding|ArithmeticOptimizer)$'),
    -- A node of any replica but the first.
    ('tensorflow', 'mirror', '(?:^|/)replica_[0-9]+/'),
    -- The type of an op that fetches the next batch.
    ('tensorflow', 'input_op', 'IteratorGetNext|^QueueDequeue|^ParseExample|^DecodeRaw'),
    -- The type of an op that draws random numbers.
    ('tensorflow', 'random_op', 'Random|TruncatedNormal|Multinomial'),
    -- A node that ran outside any function.
    ('tensorflow', 'eager', '^eager/'),
    -- The type of an op that gives a dataset.
    ('tensorflow', 'dataset', 'Dataset(?:V[0-9]+)?$'),
    -- The type of an op that raises an error at the end of its data.
    ('tensorflow', 'ends_data', '^(?:IteratorGetNext(?:Sync)?$|MultiDeviceIteratorGetNext|QueueDequeue|ReaderRead)'),
    -- A device of one process of a cluster, whose number is the capture group.
    ('tensorflow', 'task', '/task:([0-9]+)/'),
    -- The scope of the ops of an optimizer.
    ('tensorflow', 'optimizer', '(?:^|/)(?:Adadelta|Adagrad|Adam|Ftrl|GradientDescent|Momentum|RMSProp)(?:_[0-9]+)?/'),
    -- The scope of the ops of a gradient.
    ('tensorflow', 'gradient', '(?:^|/)(?:gradients|gradient_tape)(?:_[0-9]+)?/'),
    -- An op of a gradient that is named after its forward op, which is the capture group.
    ('tensorflow', 'gradient_of', '(?s)^.*(?:^|/)(?:gradients|gradient_tape)(?:_[0-9]+)?/(.+?)_grad(?:_[0-9]+)?/');
